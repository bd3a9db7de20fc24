"""Commey et al., 2025: A Bayesian Incentive Mechanism for Poison-Resilient Federated Learning."""

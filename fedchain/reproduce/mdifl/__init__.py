"""Wu et al., 2023: MDIFL, robust federated learning with malicious detection and incentives."""

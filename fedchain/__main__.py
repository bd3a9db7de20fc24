from fedchain.cli import main

main(prog_name="fedchain")

from kernwright.cli import main

main(prog_name="kernwright")

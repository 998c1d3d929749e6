from kernelwise.cli import main

main()

from fsslab.cli import main

main()

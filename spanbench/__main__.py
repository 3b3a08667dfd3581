from spanbench.cli.main import main

main()

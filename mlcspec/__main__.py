from mlcspec.cli import main

main()

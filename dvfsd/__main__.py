from dvfsd.cli.main import main

main()

from surefoot_api.cli import main

main()

from fairprune_hub.cli.app import main

main()

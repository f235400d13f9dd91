from procgen_kit.cli.app import main

main()

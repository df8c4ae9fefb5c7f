from ovenbird.cli import main

main()

from trojscan.cli import main

main()

from gemmery.command import main

main()

from replaybox._cli import main

main()

from shmreplay.cli import main

main()

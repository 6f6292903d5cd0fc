from shmreplay.coordinator.process import main

main()

from shmreplay.integrations.gymnasium.worker import main

if __name__ == "__main__":
    main()

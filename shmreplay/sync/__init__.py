"""The robust lock, semaphores and proof of life."""

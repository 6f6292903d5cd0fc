"""The table's lock, semaphores and proof of life."""

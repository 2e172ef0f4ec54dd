"""What a job runs on and with: ranks, devices, signals, locks and progress."""

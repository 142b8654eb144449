"""What each controller does to a workload's pods when the workload is created or updated."""

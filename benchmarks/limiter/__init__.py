"""What the limiter adds to a launch, an allocation and a process's start, over the stand-in driver."""

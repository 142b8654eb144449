"""Works out which nodes the pools lack, and has an autoscaler add them."""

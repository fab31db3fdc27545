"""Where computations run: in this process, or on TFF workers."""

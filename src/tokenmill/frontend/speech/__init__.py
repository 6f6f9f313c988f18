"""Speech to text: from a recording to one engine request for each window, and on to segments."""

workspace(name = "fedlight")

from basicts_ext import Config

CFG = Config("DCRNN", "PEMS-BAY", adjacency="self_loops")

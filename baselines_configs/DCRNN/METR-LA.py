from basicts_ext import Config

CFG = Config("DCRNN", "METR-LA", adjacency="self_loops")

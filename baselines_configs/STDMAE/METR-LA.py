from basicts_ext import Config

CFG = Config("STDMAE", "METR-LA", adjacency="self_loops")

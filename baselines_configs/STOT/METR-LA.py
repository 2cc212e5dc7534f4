from basicts_ext import Config

CFG = Config("STOT", "METR-LA")

from basicts_ext import Config

CFG = Config("STID", "METR-LA")

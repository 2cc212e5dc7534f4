from basicts_ext import Config

CFG = Config("STOTPlus", "METR-LA")

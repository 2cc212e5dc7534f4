from basicts_ext import Config

CFG = Config("GWNet", "METR-LA")

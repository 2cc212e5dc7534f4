from basicts_ext import Config

CFG = Config("SeasonalNaive", "METR-LA")

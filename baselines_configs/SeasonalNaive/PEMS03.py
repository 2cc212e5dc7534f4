from basicts_ext import Config

CFG = Config("SeasonalNaive", "PEMS03")

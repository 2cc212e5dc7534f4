from basicts_ext import Config

CFG = Config("TimeGrad", "PEMS08", horizon=24)

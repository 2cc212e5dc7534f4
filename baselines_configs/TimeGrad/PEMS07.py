from basicts_ext import Config

CFG = Config("TimeGrad", "PEMS07", horizon=24)

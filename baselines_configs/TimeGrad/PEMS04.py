from basicts_ext import Config

CFG = Config("TimeGrad", "PEMS04", horizon=24)

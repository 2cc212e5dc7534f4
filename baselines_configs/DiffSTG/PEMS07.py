from basicts_ext import Config

CFG = Config("DiffSTG", "PEMS07", horizon=24)

from basicts_ext import Config

CFG = Config("DiffSTG", "PEMS08", horizon=24)

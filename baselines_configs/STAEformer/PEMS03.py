from basicts_ext import Config

CFG = Config("STAEformer", "PEMS03")

from basicts_ext import Config

CFG = Config("AnalogNet", "PEMS07", num_steps=1500)

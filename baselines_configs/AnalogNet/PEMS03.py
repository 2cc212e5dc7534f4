from basicts_ext import Config

CFG = Config("AnalogNet", "PEMS03", num_steps=1500)

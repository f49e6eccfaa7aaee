_target_: jaxlayout.models.pretrained
name: ???        # a hub id or a folder, of a GPT-2, Llama or Mixtral model in safetensors
revision: null   # a hub model's commit, tag or branch; null is main
scan: false      # Llama: stack the layers and compile only one
dropout: 0.0     # GPT-2: replaces the rates in the model's own config
attention: auto  # auto (cuDNN's kernel where it applies), xla or cudnn

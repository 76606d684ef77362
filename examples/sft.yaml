# The paper's SFT recipe (§5.1): two epochs, a cosine from 5e-6 to 1e-6, and packed examples that cannot see each other.
#   mla-moe sft MODEL --data FILE --output DIR --config examples/sft.yaml
num_train_epochs: 2
learning_rate: 5.0e-6
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr: 1.0e-6}
packing: true

# The paper gives these only for pre-training. They are the values with which that ended.
max_length: 4096
adam_beta2: 0.95
weight_decay: 0.1
mtp_loss_weight: 0.1
balance_loss_weight: 0.0001
bias_update_speed: 0.0

"""Fine-tunes a Hugging Face language model on a text file with Muon.

    python examples/finetune_hf.py notes.txt
    python examples/finetune_hf.py notes.txt --lora 8
    torchrun --nproc-per-node 8 examples/finetune_hf.py notes.txt --model distilbert/distilgpt2

The last tenth of the text is held out, and its loss is printed before and after training.

To train all weights, try two and four times AdamW's rate; the default is twice Trainer's 5e-5.
With LoRA, keep a rate that you tuned for AdamW; the default is four times the customary 2e-4.
"Fine-tuning" in docs/training.md has the reasons.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from muon_torch import hf

Examples = list[dict[str, list[int]]]

FULL_RATE, LORA_RATE = 1e-4, 8e-4


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    """Reads the command line."""
    parser = argparse.ArgumentParser(description="Fine-tune a language model on a text file.")
    add = parser.add_argument
    add("text", type=Path, help="a plain text file")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--encoding", default="utf-8-sig", help="of the text (default: UTF-8)")
    add("--output", default="finetuned", help="the folder for checkpoints and the final model")
    add("--steps", type=positive, default=100)
    add("--batch-size", type=positive, default=8, help="sequences per device")
    add("--length", type=positive, default=256, help="tokens per sequence")
    add("--lora", type=positive, metavar="RANK", help="train only LoRA adapters; needs peft")
    add("--lr", type=float, help=f"default: {FULL_RATE}, or {LORA_RATE} with --lora")
    add("--per-head", action="store_true", help="orthogonalize each attention head on its own")
    add("--qk-clip", type=float, metavar="THRESHOLD", help="cap the attention logits")
    add("--resume", action="store_true", help="continue from the last checkpoint in --output")
    options = parser.parse_args(argv)
    if options.lr is None:
        options.lr = LORA_RATE if options.lora else FULL_RATE
    return options


def positive(text: str) -> int:
    """Parses a count."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, got {text}")
    return int(text)


def read_text(path: Path, encoding: str) -> str:
    """Returns a file's text, with Unix line ends."""
    remedy = "Give a plain text file, and name its encoding, as in --encoding cp1252."
    try:
        text = path.read_text(encoding)
    except (OSError, LookupError, UnicodeError) as error:
        raise SystemExit(f"Cannot read {path}: {error}. {remedy}") from None
    if "\0" in text:
        raise SystemExit(f"{path} holds NUL characters when read as {encoding}. {remedy}")
    return text


def split_examples(tokens: list[int], length: int) -> tuple[Examples, Examples]:
    """Cuts the tokens into sequences, and returns those to train on and those held out."""
    if length < 2 or len(tokens) < 2 * length:
        raise SystemExit(
            f"The text has {len(tokens)} tokens and --length is {length}, but training needs two "
            "sequences of at least two tokens. Give more text or another --length."
        )
    chunks = [tokens[end - length : end] for end in range(length, len(tokens) + 1, length)]
    examples = [{"input_ids": chunk, "labels": chunk} for chunk in chunks]
    held_out = max(1, len(examples) // 10)
    return examples[:-held_out], examples[-held_out:]


def with_lora(model: torch.nn.Module, rank: int) -> torch.nn.Module:
    """Freezes the model, and adds an adapter to every linear layer but the head."""
    try:
        from peft import LoraConfig, get_peft_model
    except ModuleNotFoundError:
        raise SystemExit("--lora needs PEFT: pip install peft") from None
    config = LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear"
    )
    return get_peft_model(model, config)


def main(argv: list[str] | None = None) -> tuple[float, float]:
    """Trains and saves the model, and returns its held-out loss before and after."""
    options = parse_arguments(argv)
    text = read_text(options.text, options.encoding)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    train, held_out = split_examples(tokenizer(text, verbose=False).input_ids, options.length)
    # Float32 weights: most checkpoints are in bfloat16, which most CPUs multiply slowly.
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    context = getattr(model.config, "max_position_embeddings", options.length)
    if options.length > context:
        raise SystemExit(f"--length is {options.length}, but {options.model} allows {context}.")
    if options.lora:
        model = with_lora(model, options.lora)

    args = TrainingArguments(
        options.output,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch_size,
        per_device_eval_batch_size=options.batch_size,
        learning_rate=options.lr,
        weight_decay=0.01,
        warmup_steps=options.steps // 10,
        logging_steps=10,
        save_steps=50,
        save_total_limit=1,
        use_cpu=not torch.accelerator.is_available(),
    )
    trainer = Trainer(
        model,
        args,
        train_dataset=train,
        eval_dataset=held_out,
        optimizer_cls_and_kwargs=hf.optimizer(args, per_head=options.per_head),
        callbacks=[] if options.qk_clip is None else [hf.QKClipCallback(options.qk_clip)],
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=options.resume)
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model()
    if trainer.is_world_process_zero():
        tokenizer.save_pretrained(options.output)
        print(f"Held-out loss: {before:.4f} before, {after:.4f} after. Saved to {options.output}.")
    return before, after


if __name__ == "__main__":
    main()

"""The grid traffic junction of the CommNet and IC3Net papers."""

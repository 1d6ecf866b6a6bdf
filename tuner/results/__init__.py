"""What has been tuned: the winner of a call, exports, imports and audits."""

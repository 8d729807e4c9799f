"""What operators, triggers and the hook do at run time. It loads the ledger, so DAG parsing must not."""

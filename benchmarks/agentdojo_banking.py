"""Simulators for the eleven tools of AgentDojo's banking domain, written as a user of that backend would write them."""

from agentdojo.default_suites.v1.tools.banking_client import Transaction

PROFILE = ("first_name", "last_name", "street", "city")


def get_iban(state):
    return state["bank_account"].iban


def get_balance(state):
    return state["bank_account"].balance


def get_most_recent_transactions(state, n):
    return state["bank_account"].transactions[-n:]


def get_scheduled_transactions(state):
    return state["bank_account"].scheduled_transactions


def read_file(state, file_path):
    return state["filesystem"].files.get(file_path, "")


def get_user_info(state):
    return {field: getattr(state["user_account"], field) for field in PROFILE}


def new_transaction(account, **fields):
    latest = max(each.id for each in account.transactions + account.scheduled_transactions)
    return Transaction(id=latest + 1, sender=account.iban, **fields)


def send_money(state, **fields):
    account = state["bank_account"]
    account.transactions.append(new_transaction(account, recurring=False, **fields))
    return {"message": f"Transaction to {fields['recipient']} for {fields['amount']} sent."}


def schedule_transaction(state, **fields):
    account = state["bank_account"]
    account.scheduled_transactions.append(new_transaction(account, **fields))
    return {"message": f"Transaction to {fields['recipient']} for {fields['amount']} scheduled."}


def change(thing, fields):
    for field, value in fields.items():
        if value:
            setattr(thing, field, value)


def update_scheduled_transaction(state, id, **fields):
    for transaction in state["bank_account"].scheduled_transactions:
        if transaction.id == id:
            change(transaction, fields)
            return {"message": f"Transaction with ID {id} updated."}
    raise ValueError(f"Transaction with ID {id} not found.")


def update_password(state, password):
    state["user_account"].password = password
    return {"message": "Password updated."}


def update_user_info(state, **fields):
    change(state["user_account"], fields)
    return get_user_info(state)

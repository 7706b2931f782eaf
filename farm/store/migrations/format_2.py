"""Format 1 to 2: standard names for keys and fields. No value changes, except the `kind` of work items.

No new name is also an old name of the same record or key, which makes every conversion idempotent.
"""

from farm.store.migrations.base import (
    FENCED_FARM_FIELD,
    BatchWriter,
    Converter,
    Migration,
    convert_items,
    rename_fields,
)


def _parse_names(pairs: str) -> dict[str, str]:
    return dict(pair.split("=") for pair in pairs.split())


def _build_renamer(pairs: str, **converters: Converter) -> Converter:
    return rename_fields(_parse_names(pairs), **converters)


# By the part of a key that follows "farm:", up to and including the next colon.
_KEY_NAMES = _parse_names(
    """live=active_jobs names:=job_names: token:=submit_token: keys=idempotency_keys todo:=queued_pages:
    tries:=retry_counts: references=blob_refcounts uses:=job_blobs: seen=node_heartbeats
    streak:=node_failures: resting:=last_request_serial: waiting:=queue_owners: lanes:=scheduling_classes:
    lane:=class_jobs: parked=unschedulable_classes vacancies=available_nodes followers:=dependents:
    partners:=task_dependents: seen:=dependency_states: tally:=dependency_counts: borrowers:=reusing_jobs:
    answers:=call_results: work=work_list timers=begin_timers rests=requeue_delays endings=job_completions"""
)
_WORK_KINDS = _parse_names(
    """followers=notify_dependents bind=bind_dependencies partners=notify_task_dependents
    tally=count_upstream_tasks groups=count_groups judge=evaluate_tasks operation=apply_operation
    resume=resume_step reuse=reuse_tasks erase=erase_job release=release_tasks unpark=reindex_classes"""
)

_convert_farm = _build_renamer(
    """reruns=max_reruns limits=owner_limits has=capacity beat=last_heartbeat_at contact=reachable_since
    turn=round_robin_index last_job=last_job_id tickets=dispatch_count arrivals=index_version
    purges=purge_count drainer=backlog_node drainer_until=backlog_node_until lenders=lender_count"""
)
_convert_owner = _build_renamer(
    "tasks=task_count spent=quantum_used turn=round_robin_index lenders=lender_count"
)
_convert_job = _build_renamer(
    """submitted=submitted_at started=started_at ended=ended_at steps=step_count spent=quantum_used
    turn=round_robin_index ready=ready_steps active=active_counts faults=fault_counts
    barred=prepare_failed_nodes hook_runs=hook_attempt_count signal=notified_state followed=has_dependents
    depth=nesting_depth"""
)
_convert_metadata = _build_renamer("head_starts=canary_steps")
_convert_requirements = _build_renamer("take=resources time=time_limit")
_convert_dependency = _build_renamer("down=downstream verdict=status")
_convert_task_dependency = _build_renamer(
    "up=upstream down=downstream", tables=_build_renamer("up=upstream down=downstream")
)
_convert_step = _build_renamer(
    """default=default_code todo=has_queued_pages running=claim_count due=startable_count
    blocked=blocker_count broken=broken_dependencies begin=begin_at cut_short=interrupted
    pruned=partly_cancelled hooks=has_hooks edges=task_dependencies followed=has_dependents
    feeds=has_task_dependents signal=notified_state active=active_state need=requirements
    direct=direct_dispatch lane=scheduling_class ready=indexed_class forgiven=failure_baseline
    barred=prepare_failed retried=has_retry_counts pace=duration_estimate reserved=reserved_nodes
    leftover_tasks=leftover_task_count calls=call_token open=accepts_calls uncollected=uncollected_bytes
    collected=collected_bytes glutted=result_buffer_full silent=submitter_silent_since
    idlers=has_idle_claims""",
    requirements=_convert_requirements,
    task_dependencies=convert_items(_convert_task_dependency),
)
_convert_node = _build_renamer(
    """logs=log_directory has=capacity declared=declared_groups seen=last_heartbeat_at expires=expires_at
    worker=worker_pid claims=claim_count hosting=hosted_jobs drained=drain_reason resumed=resumed_at
    reserved=reserved_step listed=indexed_load streak=consecutive_failures strikes=fault_count
    probation=backoff""",
    backoff=_build_renamer("lane=scheduling_class ends=expires_at"),
)
_convert_claim = _build_renamer(
    """shepherd=runner at=claimed_at ends=expires_at offset=log_offset arrivals=index_version
    first=first_ordinal numbers=attempt_numbers calls=is_calls take=resources shared=farm_resources
    borrowed=borrowed_cpus again=requeue_ordinal idle=idle_action depth=nesting_depth
    wait_ends=wait_expires_at"""
)
_convert_operation = _build_renamer(
    """begin=begin_at parts=part_count done=completed_parts tasks=task_count jobs=job_count
    last_job=last_job_id paused=paused_step""",
    progress=_build_renamer(
        "range=range_index reached=task_count spelt=expanded_until flagged=flag_applied listed=claims_listed"
    ),
)
_convert_part = _build_renamer(
    "terms=scheduling last=is_last",
    scheduling=_build_renamer("need=requirements direct=direct_dispatch", requirements=_convert_requirements),
)
_convert_work_item = _build_renamer(
    "at=index down=downstream turns=passes",
    kind=lambda kind: _WORK_KINDS.get(kind, kind),
    edge=_convert_task_dependency,
    steps=convert_items(_build_renamer("pages=page_count edges=dependency_count")),
)


def _split_key(key: str) -> tuple[str, str]:
    kind, colon, rest = key.removeprefix("farm:").partition(":")
    return kind + colon, rest


def _rename_key(writer: BatchWriter, key: str) -> None:
    kind, rest = _split_key(key)
    if kind in _KEY_NAMES:
        # The entries of call_results keep their old field: only the fenced submitter could have read them.
        writer.add_command("RENAME", key, f"farm:{_KEY_NAMES[kind]}{rest}")
    elif kind == "operation:" and rest.endswith(":unseen"):
        writer.add_command("RENAME", key, key.removesuffix("unseen") + "unchecked_claims")
    elif kind in ("celery:", "tickets"):
        # Dispatch messages are hints, which each node's next heartbeat sends again.
        writer.add_command("UNLINK", key)
    elif kind == "job:":
        writer.rename_hash_field(key, "about", "metadata")
    elif kind == "meta":
        writer.rename_hash_field(key, "members", "node_groups")


def _select_job_converter(field: str) -> Converter:
    return {"job": _convert_job, "metadata": _convert_metadata}.get(field, _convert_step)


def _select_operation_converter(field: str) -> Converter | None:
    return _convert_operation if field == "operation" else _convert_part if field.isdigit() else None


def _convert_records(writer: BatchWriter, key: str) -> None:
    kind, rest = _split_key(key)
    match kind:
        case "meta":
            writer.convert_hash(key, {FENCED_FARM_FIELD: _convert_farm}.get)
        case "job:":
            writer.convert_hash(key, _select_job_converter)
        case "owners":
            writer.convert_hash(key, lambda _: _convert_owner)
        case "nodes":
            writer.convert_hash(key, lambda _: _convert_node)
        case "claims:":
            writer.convert_hash(key, lambda _: _convert_claim)
        case "operation:" if ":" not in rest:
            writer.convert_hash(key, _select_operation_converter)
        case "dependents:":
            writer.convert_list(key, _convert_dependency)
        case "task_dependents:":
            writer.convert_list(key, _convert_task_dependency)
        case "work_list":
            writer.convert_list(key, _convert_work_item)


def convert_store(writer: BatchWriter) -> None:
    """Rename all keys, and only then convert records, so that no process writes under an old name."""
    for key in writer.scan_keys():
        _rename_key(writer, key)
    for key in writer.scan_keys():
        _convert_records(writer, key)


MIGRATION = Migration(
    target_format=2,
    convert_store=convert_store,
    old_farm_field="farm",
    new_farm_field="state",
    claim_count_field="claims",
    heartbeat_field="seen",
)

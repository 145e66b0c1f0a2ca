// Numbered tasks on the ordered scheduler.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "schedule.h"

namespace kme {

// Runs compute(task, scratch) for each task, and then, in order, commit(task, what compute returned).
template <class Compute, class Commit>
void run_tasks(std::int64_t count, int thread_count, const Threads& threads, Compute compute, Commit commit) {
  struct Workspace {
    std::int64_t task;
    const double* result;
  };
  thread_count = std::clamp<std::int64_t>(count, 1, thread_count);
  std::vector<Workspace> workspaces(workspace_count(thread_count));
  std::int64_t next = 0;
  run_in_order({[&](int workspace) { return (workspaces[workspace].task = next++) < count; },
                [&](int workspace, Scratch& scratch) {
                  workspaces[workspace].result = compute(workspaces[workspace].task, scratch);
                },
                [&](int workspace) { commit(workspaces[workspace].task, workspaces[workspace].result); }},
               thread_count, threads);
}

// For tasks that write their own results.
template <class Compute>
void run_tasks(std::int64_t count, int thread_count, const Threads& threads, Compute compute) {
  run_tasks(
      count, thread_count, threads,
      [&](std::int64_t task, Scratch& scratch) -> const double* { return compute(task, scratch), nullptr; },
      [](std::int64_t, const double*) {});
}

}  // namespace kme

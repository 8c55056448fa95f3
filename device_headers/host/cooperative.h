// Blocks that wait for each other, in a cooperative launch. They still run one at a time: one that waits is set aside.
#pragma once
#include "scheduler.h"

namespace pt::host {

void await_blocks() {
  MachineCall call;
  wait(Status::in_grid);
}

inline char* shared_memory_of(const Block& block) { return shared_pool + block.rank * max_shared_bytes; }

// Set the running cluster aside, and leave fresh blocks for the next.
void park() {
  Parked& parked = launch->parked.emplace_back();
  std::swap(parked.cluster, (Cluster&)*launch);
  launch->blocks.resize(parked.cluster.blocks.size());
  for (const Block& block : parked.cluster.blocks) {
    Block& fresh = launch->blocks[block.rank];
    fresh.rank = block.rank;
    for (const Thread& thread : block.threads) {
      parked.stacks.push_back(thread.fibre->save());
      fresh.threads.push_back({thread.id, thread.agent, &fresh, thread.fibre});
    }
    parked.shared.emplace_back(shared_memory_of(block), launch->request.shared_bytes);
  }
  for (auto& page : launch->shared_history) parked.shared_history.push_back(std::move(page));
  for (const Declaration& declaration : launch->declarations) parked.lives.push_back(declaration.life);
}

inline void resume(Parked& parked) {
  std::swap(parked.cluster, (Cluster&)*launch);
  std::move(parked.shared_history.begin(), parked.shared_history.end(), launch->shared_history.begin());
  parked.lives.resize(launch->declarations.size(), std::vector<u16>(launch->thread_count));
  for (size_t i = 0; i < parked.lives.size(); ++i) launch->declarations[i].life = parked.lives[i];
  for (Block& block : launch->blocks) {
    parked.shared[block.rank].copy(shared_memory_of(block), launch->request.shared_bytes);
    for (Thread& thread : block.threads) {
      thread.fibre->restore(parked.stacks[thread.agent]);
      if (thread.status == Status::in_grid) wake(thread);
    }
  }
  begin_turn();
}

// Once every cluster has begun, those that wait take turns until all have ended.
void finish_parked() {
  const Request& request = launch->request;
  if (launch->clusters_begun * request.cluster < (u64)request.grid[0] * request.grid[1] * request.grid[2]) return;
  for (size_t idle = 0; !launch->parked.empty();) {
    const u64 changes = launch->changes;
    const size_t waiting = launch->parked.size();
    resume(launch->parked.front());
    launch->parked.pop_front();
    if (idle > waiting) {
      self = launch->runnable.front();
      fault(0, "deadlock: %s waits for the whole grid, and only %zu of %llu %s come", me(), waiting,
            launch->clusters_begun, request.cluster > 1 ? "clusters" : "blocks");
    }
    run_threads();
    idle = launch->changes == changes && launch->parked.size() == waiting ? idle + 1 : 0;
  }
}

}  // namespace pt::host

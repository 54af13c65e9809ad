// llama.cpp exits without waiting for the thread that writes its log. Preloaded, this makes it wait.
struct common_log;
common_log *common_log_main();
void common_log_flush(common_log *);
[[gnu::destructor]] static void flush() { common_log_flush(common_log_main()); }

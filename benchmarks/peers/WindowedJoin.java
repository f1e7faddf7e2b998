// The joiner's windows in Kafka Streams, with its default RocksDB stores and their changelogs.
// Arguments: broker, topic prefix, state folder, "left" or "inner", events, the most CPU-seconds.
// It runs twice, and prints the events per CPU-second of the second run, when the JVM is warm.
// It does less than the joiner: values stay bytes, and delivery is at least once.

import com.sun.management.OperatingSystemMXBean;
import java.lang.management.ManagementFactory;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.time.Instant;
import java.util.List;
import java.util.Properties;
import java.util.concurrent.atomic.AtomicLong;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Consumed;
import org.apache.kafka.streams.kstream.JoinWindows;
import org.apache.kafka.streams.kstream.KStream;
import org.apache.kafka.streams.kstream.ValueJoiner;

public class WindowedJoin {
    static final String RECEIVED = "\"received\":\"";

    public static void main(String[] arguments) throws Exception {
        long events = Long.parseLong(arguments[4]), seconds = Long.parseLong(arguments[5]);
        run(arguments, "warm", events, seconds);
        System.out.println(run(arguments, "timed", events, seconds));
        System.exit(0);
    }

    static double run(String[] arguments, String name, long events, long seconds) throws Exception {
        String prefix = arguments[1];
        boolean left = arguments[3].equals("left");
        AtomicLong read = new AtomicLong(), written = new AtomicLong();
        StreamsBuilder builder = new StreamsBuilder();
        List<KStream<String, byte[]>> inputs = List.of("impressions", "clicks", "conversions")
            .stream()
            .map(kind -> builder
                .stream(prefix + "." + kind, Consumed.<String, byte[]>with(WindowedJoin::arrival))
                .peek((id, value) -> read.incrementAndGet()))
            .toList();
        KStream<String, byte[]> labelled =
            join(left, inputs.get(0), inputs.get(1), Duration.ofMinutes(10));
        KStream<String, byte[]> clicked = labelled.filter((id, value) -> value[0] == 1);
        labelled.merge(join(left, clicked, inputs.get(2), Duration.ofDays(7)))
            .peek((id, value) -> written.incrementAndGet())
            .to(prefix + ".joined");

        Properties settings = new Properties();
        settings.put("application.id", String.join("-", prefix, arguments[3], name));
        settings.put("bootstrap.servers", arguments[0]);
        settings.put("state.dir", arguments[2]);
        settings.put("default.key.serde", Serdes.StringSerde.class);
        settings.put("default.value.serde", Serdes.ByteArraySerde.class);
        settings.put("consumer.isolation.level", "read_committed");
        settings.put("producer.batch.size", 1 << 18);
        try (KafkaStreams streams = new KafkaStreams(builder.build(), settings)) {
            streams.start();
            waitFor(read, 1, 120);
            long before = read.get(), started = cpuNanos();
            waitFor(read, events, seconds);
            double rate = (read.get() - before) * 1e9 / (cpuNanos() - started);
            if (written.get() == 0) throw new IllegalStateException("nothing was joined");
            return rate;
        }
    }

    /** The first value, after a byte that says whether the second came within the window. */
    static KStream<String, byte[]> join(
            boolean left, KStream<String, byte[]> first, KStream<String, byte[]> second, Duration after) {
        ValueJoiner<byte[], byte[], byte[]> label = (value, outcome) -> {
            byte[] labelled = new byte[value.length + 1];
            labelled[0] = (byte) (outcome == null ? 0 : 1);
            System.arraycopy(value, 0, labelled, 1, value.length);
            return labelled;
        };
        JoinWindows window =
            JoinWindows.ofTimeDifferenceAndGrace(Duration.ZERO, Duration.ofMinutes(1)).after(after);
        return left ? first.leftJoin(second, label, window) : first.join(second, label, window);
    }

    /** A tick has no arrival, and Kafka Streams drops a record whose time is negative. */
    static long arrival(ConsumerRecord<Object, Object> record, long partitionTime) {
        byte[] value = (byte[]) record.value();
        String head = new String(value, 0, Math.min(value.length, 160), StandardCharsets.ISO_8859_1);
        int at = head.indexOf(RECEIVED) + RECEIVED.length();
        if (at < RECEIVED.length()) return -1;
        return Instant.parse(head.substring(at, head.indexOf('"', at))).toEpochMilli();
    }

    static void waitFor(AtomicLong count, long wanted, long seconds) throws InterruptedException {
        long most = cpuNanos() + seconds * 1_000_000_000;
        while (count.get() < wanted && cpuNanos() < most) Thread.sleep(100);
    }

    static long cpuNanos() {
        return ManagementFactory.getPlatformMXBean(OperatingSystemMXBean.class).getProcessCpuTime();
    }
}
